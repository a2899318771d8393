"""What a worker does once before it serves: it captures CUDA graphs and checks its own results."""
