"""The CUDA pipeline around an engine: upload, resize, network and read-back, with no torch and no host sync inside."""
