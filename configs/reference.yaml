# Every operation in plain numpy, as the file has it: slow, and the one to compare others with.
version: 1
backends: [reference]
optimize: false
