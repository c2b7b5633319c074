"""The parts that models are made of. Each takes its share of the weights from the mesh."""
