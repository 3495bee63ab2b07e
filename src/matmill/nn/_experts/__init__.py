"""The experts of transformers' mixture-of-experts models, on matmill."""
