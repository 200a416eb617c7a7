"""Run folders as any process sees them: their records, what those mean, and how to read beside a trainer."""
