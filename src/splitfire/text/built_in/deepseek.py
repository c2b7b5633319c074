"""The chat templates of DeepSeek V3.2 and V4.

The instructions in them are DeepSeek's, to the letter, because the models were trained on them. Both templates show
only an opening system message, so the prompter turns any later one into a user's message.
"""

# ruff: noqa: E501, RUF001

_SHARED = r"""
{%- macro calls_block(calls, tag) -%}
    {{- '\n\n<｜DSML｜' ~ tag ~ '>\n' -}}
    {%- for call in calls -%}
        {{- '<｜DSML｜invoke name="' ~ call.function.name ~ '">\n' -}}
        {%- for key, value in call.function.arguments.items() -%}
            {{- '<｜DSML｜parameter name="' ~ key ~ '" string="' ~ (value is string) | tojson ~ '">' -}}
            {{- (value if value is string else value | tojson) ~ '</｜DSML｜parameter>\n' -}}
        {%- else -%}
            {{- '\n' -}}
        {%- endfor -%}
        {{- '</｜DSML｜invoke>\n' -}}
    {%- endfor -%}
    {{- '</｜DSML｜' ~ tag ~ '>' -}}
{%- endmacro -%}
{%- macro schemas() -%}
    {{- tools | map(attribute='function') | map('tojson') | join('\n') -}}
{%- endmacro -%}
{%- set system = messages[0].content if messages and messages[0].role == 'system' else '' -%}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list -%}
{{- '<｜begin▁of▁sentence｜>' -}}
"""

V3_2 = (
    _SHARED
    + r"""
{%- set thinks = thinking | default(enable_thinking | default(false)) -%}
{%- set last = namespace(question=-1) -%}
{%- for message in turns -%}
    {%- if message.role == 'user' %}{% set last.question = loop.index0 %}{% endif -%}
{%- endfor -%}
{{- system -}}
{%- if tools %}


## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{{ schemas() }}
</functions>
{% endif -%}
{%- for message in turns -%}
    {%- set follows_result = not loop.first and loop.previtem.role == 'tool' -%}
    {%- if message.role == 'user' -%}
        {{- ('</think>' if follows_result) ~ '<｜User｜>' ~ message.content -}}
    {%- elif message.role == 'tool' -%}
        {{- ('\n\n<function_results>' if not follows_result) ~ '\n<result>' ~ message.content ~ '</result>' -}}
        {{- '\n</function_results>\n\n' if loop.last or loop.nextitem.role != 'tool' -}}
    {%- else -%}
        {{- '<｜Assistant｜>' if not follows_result -}}
        {{- '<think>' ~ message.reasoning_content if thinks and loop.index0 > last.question -}}
        {{- '</think>' ~ (message.content or '') -}}
        {{- calls_block(message.tool_calls, 'function_calls') if message.tool_calls -}}
        {{- '<｜end▁of▁sentence｜>' -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<｜Assistant｜>' if not turns or turns[-1].role != 'tool' -}}
    {{- '<think>' if thinks else '</think>' -}}
{%- endif -%}
"""
)

V4 = (
    _SHARED
    + r"""
{%- set thinks = thinking | default(enable_thinking | default(true)) -%}
{%- set effort = reasoning_effort | default('low') -%}
{%- set keeps_reasoning = tools or not drop_thinking | default(true) -%}
{%- set last = namespace(question=-1) -%}
{%- for message in turns -%}
    {%- if message.role != 'assistant' %}{% set last.question = loop.index0 %}{% endif -%}
{%- endfor -%}
{%- if thinks and effort == 'high' %}
Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.

{% elif thinks and effort == 'max' %}
Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no assumption remains unchecked and no error remains undiscovered.

{% endif -%}
{{- system -}}
{%- if tools %}


## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{{ schemas() }}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
{% endif -%}
{%- for message in turns -%}
    {%- if message.role == 'assistant' -%}
        {{- '<｜Assistant｜>' -}}
        {{- '<think>' ~ message.reasoning_content if thinks and (keeps_reasoning or loop.index0 > last.question) -}}
        {{- '</think>' ~ (message.content or '') -}}
        {{- calls_block(message.tool_calls, 'tool_calls') if message.tool_calls -}}
        {{- '<｜end▁of▁sentence｜>' -}}
    {%- else -%}
        {{- '<｜User｜>' if loop.first or loop.previtem.role == 'assistant' else '\n\n' -}}
        {{- '<tool_result>' ~ message.content ~ '</tool_result>' if message.role == 'tool' else message.content -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<｜Assistant｜>' ~ ('<think>' if thinks else '</think>') -}}
{%- endif -%}
"""
)
