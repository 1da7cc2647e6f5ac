"""How a product finds its pixels. `next_tile` gives a tile's input pointers and output pixels, and moves on.

A tile is always whole: where pixels run out, it overlaps the tile before or repeats its last pixel.
"""

from typing import Any

from neurun_py.simd import Pointer, minimum, parameters, static, where


@parameters
class Rows:
    """Pixels are the rows of a matrix, and `x` is row 0."""

    pitch: int
    may_be_short: bool = static()  # a call's last pixel may have less than a tile of valid pixels before it

    def begin(self, first: Any) -> Any:
        return 0

    def next_tile(self, rows: int, x: Pointer, start: Any, place: Any, last: Any) -> Any:
        if self.may_be_short:
            pixels = [minimum(start + row, last - 1) for row in range(rows)]
        else:
            pixels = [minimum(start, last - rows) + row for row in range(rows)]
        return [x + pixel * self.pitch for pixel in pixels], pixels, start + rows, place


@parameters
class Window:
    """Pixels are the places of a sliding window. A call stays within one image, and `x` is that image."""

    # Tiles do not cross from one row of places to the next, and calls take whole rows. Otherwise any run will do.
    within_rows: bool = static()
    width: int
    plane: int
    row_step: int  # in the input, in floats
    column_step: int
    first_output: int  # in the output, in pixels
    output_image_step: int
    output_row_step: int
    output_column_step: int

    def begin(self, first: Any) -> Any:
        """A pixel's column, and where its row starts in the input and in the output."""
        image, within = first // self.plane, first % self.plane
        row = within // self.width
        output = self.first_output + image * self.output_image_step + row * self.output_row_step
        return within % self.width, row * self.row_step, output

    def next_tile(self, rows: int, x: Pointer, start: Any, place: Any, last: Any) -> Any:
        column, source, output = place
        if self.within_rows:
            shifted, taken = minimum(column, self.width - rows), minimum(self.width - column, rows)
            places = [(shifted + row, source, output) for row in range(rows)]
            start, place = start + taken, self._moved(place, taken)
        else:
            places = []
            for row in range(rows):
                places.append(place)
                place = self._moved(place, where(start + row + 1 < last, 1, 0))
            start += rows
        inputs = [x + source + column * self.column_step for column, source, _ in places]
        return inputs, [output + column * self.output_column_step for column, _, output in places], start, place

    def _moved(self, place: Any, columns: Any) -> Any:
        column, source, output = place
        wraps = column + columns == self.width
        down = where(wraps, self.row_step, 0), where(wraps, self.output_row_step, 0)
        return where(wraps, 0, column + columns), source + down[0], output + down[1]


Walk = Rows | Window
