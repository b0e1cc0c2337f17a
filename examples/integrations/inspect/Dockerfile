FROM python
WORKDIR /work
RUN seq 1 100 >numbers.txt
