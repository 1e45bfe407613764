"""The Keys and Tensors accounts: whatever a checkpoint holds is read, known to be inert, or refused."""
