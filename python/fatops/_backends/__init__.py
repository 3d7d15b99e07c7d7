"""The array libraries: allocation, streams, autograd and registration, written once for every operator."""
