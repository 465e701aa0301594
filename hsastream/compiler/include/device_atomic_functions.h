/* Kernels see what this declares without asking; it only lets their #include succeed. */
