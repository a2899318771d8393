"""Every operation in plain torch, which serves a CPU, float32, and the gradients of full fine-tuning."""
