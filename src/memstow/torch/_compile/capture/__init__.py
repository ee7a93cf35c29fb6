"""Takes a graph from Dynamo, traces its backward pass, and translates both into a Program."""
