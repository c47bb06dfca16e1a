"""Choosing for AMD chips.

Thousands of candidates are rated at once, as records whose fields are columns. From a `Request`,
`designs` lists tiles and pipelines, `resources` says what each takes, `schedules` deals the problem
out to workgroups, and `estimate` gives a time. `gemm` joins those steps.
"""
