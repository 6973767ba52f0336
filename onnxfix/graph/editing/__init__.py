"""Making nodes, and putting them in the place of others."""
