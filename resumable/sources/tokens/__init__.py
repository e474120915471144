"""Files of tokens, read as rows of one length."""
