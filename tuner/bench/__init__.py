"""Sends a workload over HTTP, keeps raw timings and summarises them."""
