"""One subclass of `Source` for each kind of row. It declares its own keys, and says how cells become rows."""
