from django.db import migrations

from onceward.web.django.schema import ApplyVersion


class Migration(migrations.Migration):
    initial = True
    operations = (ApplyVersion(1),)
