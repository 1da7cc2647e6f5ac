#!/bin/sh
# Make all that a container needs in one folder, and run it: sh container.sh FOLDER
# The Dockerfile calls this in a stage that has the compiler, and keeps only the folder.
set -eu
here=$(dirname "$0")
folder=${1:?give a folder to build in}
mkdir -p "$folder"
neurun compile sample:digits.tflite -o "$folder/digits.neurun" \
    --target x86-64-v2 --target x86-64-v3 --target x86-64-v4 --target armv8.2-a
python3 -m venv --without-pip "$folder/venv"
python3 -m pip --python "$folder/venv/bin/python" install --quiet --no-deps --no-compile numpy "$here/../.."
cp "$here/classify.py" "$folder"
# This first run also writes the bytecode of the few modules that it needs.
"$folder/venv/bin/python" -I "$folder/classify.py" "$folder/digits.neurun"
