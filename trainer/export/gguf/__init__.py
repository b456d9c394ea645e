"""A model as a GGUF file and a Modelfile, by llama.cpp's own programs."""
