"""The files of a batch job: its requests, its answers, and which model wrote them."""
