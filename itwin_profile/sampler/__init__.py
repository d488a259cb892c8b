"""The process that reads the sensors, records, and delivers."""
