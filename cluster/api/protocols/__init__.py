"""OpenAI's and Anthropic's APIs. Each translates its request into a `Job`, and formats the job's output."""
