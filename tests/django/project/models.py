from django.db import models


class Account(models.Model):
    name = models.CharField(max_length=40, unique=True)
    balance = models.IntegerField(default=100)
    version = models.IntegerField(default=1)


class Payment(models.Model):
    amount = models.IntegerField(default=10)
