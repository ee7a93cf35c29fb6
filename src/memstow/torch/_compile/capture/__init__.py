"""Takes a graph from Dynamo, traces its backward pass, and links the result to autograd."""
