"""From executables to results. It imports only numpy, `errors` and `executable`, and knows nothing of graphs."""
