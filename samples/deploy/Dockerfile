# From the top of the checkout: docker build -f samples/deploy/Dockerfile .
FROM python:3.13-slim AS compiler
COPY . /source
RUN pip install /source && sh /source/samples/deploy/container.sh /app

FROM python:3.13-slim
COPY --from=compiler /app /app
CMD ["/app/venv/bin/python", "/app/classify.py", "/app/digits.neurun"]
