"""`python -m bench.finetune`: a real model, trained by our optimizers and by torch's."""
