"""The binary formats that all backends share: packets, ELF, DLPack, and what a kernel takes."""
