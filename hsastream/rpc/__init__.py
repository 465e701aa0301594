"""What kernels ask of the host: the requests, printf's formatting, and our own mailbox."""
