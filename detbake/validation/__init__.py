"""Following a model from PyTorch to its engine, and naming the stage at which it stops finding the same objects."""
