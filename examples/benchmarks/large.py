"""Image-sized samples, 2 workers each: the cost of moving 19 MB batches."""

from small import main
from synthetic import Large

if __name__ == "__main__":
    main("large", Large())
