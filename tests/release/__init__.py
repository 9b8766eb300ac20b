"""Tests that what worked with an earlier release works with the docc of today."""
