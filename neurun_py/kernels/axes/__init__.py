"""Operations along axes: reductions, softmax, normalisations, running sums and ranking."""
