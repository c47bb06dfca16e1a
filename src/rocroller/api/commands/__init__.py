"""From a traced function and its examples to a Command, and its Signature."""
