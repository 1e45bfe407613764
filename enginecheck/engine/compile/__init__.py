"""Plan -> Routine: each op as kernel calls, over buffers that share memory."""
