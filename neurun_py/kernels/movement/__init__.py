"""Operations that move stored values of any type."""
