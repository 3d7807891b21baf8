# A single plant, with no graph.
{}
