"""Every operation in plain torch: for a CPU, for float32, and for full fine-tuning's gradients."""
