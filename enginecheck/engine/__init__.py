"""Plan -> Engine: kernel calls, their backends, sessions, and text in and out."""
