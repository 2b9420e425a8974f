"""Training weights, as opposed to gates. It works on Hugging Face modules, which have dropout and tied weights."""
