"""The checks that run beside a kernel. Each reports findings, and changes no result."""
