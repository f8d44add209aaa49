"""What a model is: its family, config, tensors and tokenizer."""
