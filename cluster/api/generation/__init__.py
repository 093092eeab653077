"""The part of the API that all protocols share: it admits a job, submits it, and turns its tokens into text."""
