"""The chat template of Kimi K3. The instructions in it are Moonshot's, to the letter."""

K3 = r"""
{%- macro start(name) -%}
    {{- '<|open|>' ~ name -}}
    {%- for key, value in kwargs.items() if value is not none -%}
        {{- ' ' ~ key ~ '="' ~ value | string | replace('&', '&amp;') | replace('"', '&quot;') ~ '"' -}}
    {%- endfor -%}
    {{- '<|sep|>' -}}
{%- endmacro -%}
{%- macro end(name) %}<|close|>{{ name }}<|sep|>{% endmacro -%}
{%- macro kind(value) -%}
    {%- if value is string %}string
    {%- elif value is boolean %}boolean
    {%- elif value is number %}number
    {%- elif value is none %}null
    {%- elif value is mapping %}object
    {%- else %}array
    {%- endif -%}
{%- endmacro -%}
{%- set end_message = '<|close|>message<|sep|><|end_of_msg|>' -%}
{%- set thinks = thinking | default(true) -%}
{%- set effort = thinking_effort | default('max') -%}
{%- if tools -%}
    {{- start('message', role='system', type='tool-declare') -}}
    {{- '# Tools\nHere are the available tools, described in JSONSchema.\n\n' -}}
    {{- '```json\n' ~ tools | tojson(separators=(',', ':'), sort_keys=true) ~ '\n```' ~ end_message -}}
{%- endif -%}
{%- if thinks and effort is not none -%}
    {%- if effort not in ('low', 'high', 'max') -%}
        {{- raise_exception('thinking_effort should be low, high or max.') -}}
    {%- endif -%}
    {{- start('message', role='system', type='thinking-effort') -}}
    {{- '`thinking_effort` guides on how much to think in your thinking channel (not including the response ' -}}
    {{- 'channel), supported values include `low`, `medium`, `high`, and `max`.\n' -}}
    {{- 'Now the system is invoked with `thinking_effort=' ~ effort ~ '`.' ~ end_message -}}
{%- endif -%}
{%- set turn = namespace(calls=[], results=0) -%}
{%- for message in messages -%}
    {%- if message.role == 'tool' -%}
        {%- set turn.results = turn.results + 1 -%}
        {{- start('message', role='tool', tool=turn.calls[turn.results - 1].function.name, index=turn.results) -}}
    {%- else -%}
        {{- start('message', role=message.role, name=message.name or none) -}}
    {%- endif -%}
    {%- if message.role != 'assistant' -%}
        {{- message.content -}}
    {%- else -%}
        {%- set turn.calls = message.tool_calls -%}
        {%- set turn.results = 0 -%}
        {%- if thinks -%}
            {{- start('think') ~ (message.reasoning_content if message.reasoning_content | trim) ~ end('think') -}}
        {%- endif -%}
        {{- start('response') ~ (message.content or '') ~ end('response') -}}
        {%- for call in message.tool_calls -%}
            {{- (start('tools') if loop.first) ~ start('call', tool=call.function.name, index=loop.index) -}}
            {%- for key, value in call.function.arguments.items() -%}
                {{- start('argument', key=key, type=kind(value)) -}}
                {{- (value if value is string else value | tojson) ~ end('argument') -}}
            {%- endfor -%}
            {{- end('call') ~ (end('tools') if loop.last) -}}
        {%- endfor -%}
    {%- endif -%}
    {{- end_message -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- start('message', role='assistant') ~ start('think' if thinks else 'response') -}}
{%- endif -%}
"""
