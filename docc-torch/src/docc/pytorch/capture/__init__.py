"""From Dynamo's graph to a functional ATen graph, and the cache that skips that work."""
