"""How a batch is cut into work: tiles of rows, splits of keys, and pages."""
