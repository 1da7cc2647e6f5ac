#!/bin/sh
# On any machine, make a folder to copy to a Raspberry Pi 3, 4 or 5 with a 64-bit system: sh board.sh FOLDER
set -eu
here=$(dirname "$0")
folder=${1:?give a folder to build in}
mkdir -p "$folder"
neurun compile sample:digits.tflite -o "$folder/digits.neurun" --target armv8-a --target armv8.2-a
python3 -m pip wheel --quiet --no-deps --wheel-dir "$folder" "$here/../.."
cp "$here/classify.py" "$folder"
echo "On the board, in a copy of $folder:"
echo "  pip install --no-deps numpy neurun_py-*.whl && python classify.py digits.neurun"
