"""From a Problem to a loaded plan. It knows nothing of torch."""
