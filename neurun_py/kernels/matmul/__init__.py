"""Float products of two computed tensors, alone or as attention."""
