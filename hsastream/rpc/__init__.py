"""What kernels ask of the host: printf's formatting, and the wire protocols that carry it."""
