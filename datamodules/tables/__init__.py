"""Files in any form to tables, and their cells to ids, numbers and times."""
