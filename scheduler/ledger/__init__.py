"""The pool's state in Redis: the only code that knows a key or an operation's name."""
