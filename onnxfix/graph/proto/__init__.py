"""Between protobuf and the graph in memory, with large weights left in their files."""
