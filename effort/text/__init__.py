"""Between text and tokens: tokenizers, chat templates, and the parts of a reply."""
