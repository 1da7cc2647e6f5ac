#!/bin/sh
# Build and run a C program that holds the digit classifier: sh c.sh FOLDER
set -eu
folder=${1:?give a folder to build in}
neurun export-c sample:digits.tflite -o "$folder" --name digits
cc -O2 -I "$folder" "$(dirname "$0")/classify.c" "$folder/digits.o" -o "$folder/classify"
"$folder/classify"
